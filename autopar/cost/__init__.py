"""What a schedule costs on some hardware, in time and in memory."""
