"""The live requests, from their arrival to their end."""
