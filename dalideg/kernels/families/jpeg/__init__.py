"""JPEG, equal to libjpeg's bit for bit."""
