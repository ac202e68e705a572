"""Taking settlement files into the books, and following up on what they leave open."""
