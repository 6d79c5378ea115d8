"""The bundled recipes and overlays."""
