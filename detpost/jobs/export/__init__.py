"""`detpost export`"""
