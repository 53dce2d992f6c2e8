"""From what has been measured to what is done. It needs no model, no data and no tensor."""
