"""Rules that turn quantize/dequantize patterns into kernel calls."""
