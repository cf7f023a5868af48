"""What passes and transforms ask of a program. Nothing here changes one."""
