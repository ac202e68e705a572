"""The judge of a run. It reads plain data, and imports nothing of the product or the sandbox.

It is given what clients saw and how everything stood once the faults had stopped. It knows the
promises, and not how the product keeps them.
"""
