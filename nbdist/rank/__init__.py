"""Inside a rank: an ipykernel whose messages travel through its agent."""
