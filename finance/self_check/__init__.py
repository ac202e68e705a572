"""The checks of `audit verify`, done in small steps by the serving process."""
