"""From flat pictures to result folders."""
