"""A payment, its attempts at providers, and every decision about them."""
