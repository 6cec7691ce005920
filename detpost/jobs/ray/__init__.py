"""`detpost detect --ray`"""
