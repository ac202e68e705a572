"""Read models: functions of the log, with their SQL and their queries."""
