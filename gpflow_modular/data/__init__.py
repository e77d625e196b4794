"""The one place where input is read: any library's table, and any kind of number or time."""
