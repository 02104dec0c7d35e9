"""Every setting, declared once. Nothing here imports a heavy library."""
