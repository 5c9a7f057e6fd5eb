"""What the scripts stand on. It is no importable API: its functions and modules change freely."""
