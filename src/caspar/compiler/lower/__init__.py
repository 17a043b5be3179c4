"""From array expressions to stages of scalar templates."""
