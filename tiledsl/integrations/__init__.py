"""What a library of operations needs: any framework's arrays and transforms, argument checks, and launching."""
