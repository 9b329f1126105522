"""What paging needs of each API: to edit a history, and to make one reply of several."""
