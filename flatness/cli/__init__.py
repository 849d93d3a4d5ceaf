"""The `flatness` command. Modules here import what is slow (torch, numpy, matplotlib) only when a command needs it."""
