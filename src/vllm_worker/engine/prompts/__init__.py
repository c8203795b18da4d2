"""Makes a chat's prompt the one that the model was trained on, or refuses the chat."""
