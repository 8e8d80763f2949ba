"""One module for each group of speed targets. run.py lists them."""
