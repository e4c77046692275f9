from localneuron.frontends.torch.native.environment import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
