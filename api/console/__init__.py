"""The console for operators and finance: pages drawn on the server, one module for each area."""
