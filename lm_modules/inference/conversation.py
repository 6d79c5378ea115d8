from .text import Conversation as Conversation  # SHIM
