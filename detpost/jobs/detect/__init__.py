"""`detpost detect`"""
