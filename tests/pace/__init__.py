"""What each process spends on a token at a GPU's pace: `make pace`."""
