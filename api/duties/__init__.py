"""The workers that a serving lease holder runs. Each module has `duties(service)`."""
