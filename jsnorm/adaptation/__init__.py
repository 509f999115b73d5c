"""Test-time adaptation, with one module for each adapter."""
