"""What a trained team's messages do and say."""
