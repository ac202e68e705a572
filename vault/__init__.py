"""The card vault: a program apart, with its own database and keys. Card numbers stay in it."""
