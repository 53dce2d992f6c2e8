"""The controller, which measures the stream and asks the policy for each decision."""
