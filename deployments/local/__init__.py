"""What only a start on one machine needs: its checks, its port and its private Ray."""
