"""Reading text: what kind of answer a request asks for, and the answer that a reply gives."""
