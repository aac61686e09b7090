"""Turns launches into a program: waves, workspace and bytecode."""
