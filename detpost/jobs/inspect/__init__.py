"""`detpost inspect`"""
