"""Turns each call into a program.

A starter checks the arguments and takes the buffers at once, in the caller's thread, and raises if
they are bad. The program that it returns communicates later, when the schedule polls it.
"""
