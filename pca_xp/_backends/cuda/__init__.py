"""Float32-accurate products on 16-bit tensor cores."""
