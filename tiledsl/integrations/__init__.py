"""What a library of operations needs: any framework's arrays, argument checks, autograd and launching."""
