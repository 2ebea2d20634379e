"""Ways to answer a prompt, a file each. Their settings import no torch."""
