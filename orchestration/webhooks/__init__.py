"""What providers tell us unasked: processing the inbox, and finding what never reached it."""
