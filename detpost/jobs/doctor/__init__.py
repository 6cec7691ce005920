"""`detpost doctor`"""
