"""From records to training examples: documents, completions, chats and preference pairs, with their loss masks.

A record passes through `settings` (normalised), `forms` and `messages` (parsed), `chat` and `template` (rendered),
and `loss_mask` (tokenized). `reader` and `encoder` drive those steps over whole files.
"""
