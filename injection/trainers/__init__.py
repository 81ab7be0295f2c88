"""Injection and probe logging inside other people's trainers. Each module imports only its own trainer."""
