theorem one_times_one : 1 * 1 = 1 := rfl

-- The project has a definition of this name too.
def Big (_ : Nat) : Prop := True
