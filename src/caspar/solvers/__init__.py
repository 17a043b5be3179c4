"""The methods, each written once in the staged language, around shared stopping tests."""
