"""One module for each part of the console. Its `area` lists its pages and its actions."""
