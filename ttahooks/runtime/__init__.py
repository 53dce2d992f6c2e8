"""Safe access to any `nn.Module`. Nothing outside this package changes one."""
