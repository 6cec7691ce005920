"""`detpost post`"""
