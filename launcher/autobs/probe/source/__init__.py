"""What only the user's source can tell. It makes a trial look further, or raises a doubt."""
