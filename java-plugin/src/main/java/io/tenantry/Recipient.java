package io.tenantry;

import io.tenantry.internal.Native;
import java.util.function.LongConsumer;

/** Whom a message is sealed to. */
public final class Recipient {
  final LongConsumer addTo;

  private Recipient(LongConsumer addTo) {
    this.addTo = addTo;
  }

  /** {@code region/agent} in the sender's own tenant and region, or a certificate in PEM. */
  public static Recipient of(String nameOrCertificate) {
    return new Recipient(recipients -> Native.recipientsAdd(recipients, nameOrCertificate, 0));
  }

  /**
   * Every present and future member of a group: {@code name} in the sender's own tenant, or {@code
   * tenant/name}.
   */
  public static Recipient group(String group) {
    return of("group:" + group);
  }

  /** The signer of a message that would still verify. */
  public static Recipient of(Signer signer) {
    return new Recipient(
        recipients -> signer.proof().run(proof -> Native.recipientsAdd(recipients, "", proof)));
  }
}
