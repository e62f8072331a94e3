"""Convert the formats that earlier releases stored to the current ones. No other code reads an old format."""
