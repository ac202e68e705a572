"""What stands in for PostgreSQL and Kafka. tests/simulation/test_contract.py holds them to it."""
