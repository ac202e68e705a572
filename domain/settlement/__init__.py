"""Proving the books against providers' settlement files. See docs/reconciliation.md.

A line is first claimed in the house book (`claims`), which gives it a place (`placing`). If that
place is a payment, the merchant's book finds which of the payment's `items` the line settles
(`matching`), and posts it or turns it down (`posting`). The house book then notes that verdict.

A line that fits nowhere is a case, and so is an item that no line settles (`gaps`). People end
cases (`casework`) with `remedies`.
"""
